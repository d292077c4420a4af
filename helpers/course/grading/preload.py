"""The fork server imports this module first, and nothing else imports it.

Importing torch and transformers makes many objects and little garbage, so running the garbage collector meanwhile
only wastes time. Each submission's process switches the collector on again.
"""

import gc

gc.disable()
