# conda env create -f environment.yml     (or: micromamba create -f environment.yml)
# Only Python comes from conda: its packages would pair a CPU build of torch with a CUDA build of bitsandbytes.
name: decodelab
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pip
  - pip:
      - -c constraints.txt
      - -e .
