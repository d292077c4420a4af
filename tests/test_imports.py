"""What importing costs. Which module may import which is checked by import-linter, as pyproject.toml sets it up."""

import subprocess
import sys


def test_heavy_packages_wait_until_they_are_asked_for():
    program = (
        "import sys, decodelab, helpers.cli; assert 'torch' not in sys.modules; import helpers; helpers.load; "
        "assert not {'peft', 'gguf', 'nbgrader', 'jaxtyping', 'llguidance', 'jsonschema', 'fastapi'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
