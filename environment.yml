# The same packages as pyproject.toml with its dev extra; a test keeps the two in step.
name: oom-notebooks
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  - pip
  - click>=8.2
  - cloudpickle>=3.0
  - filelock>=3.13
  - ipykernel>=6.29
  - ipywidgets>=8.1
  - jinja2>=3.1
  - jupyterlab>=4.2
  - matplotlib-base>=3.9
  - nbconvert>=7.16
  - nbformat>=5.10
  - numba>=0.61
  - numpy>=2.0
  - pandas>=2.2
  - papermill>=2.6
  - pillow>=11.0
  - psutil>=6.0
  - safetensors>=0.5
  - scikit-image>=0.25
  - scikit-learn>=1.5
  - seaborn>=0.13
  - tensorboard>=2.18
  - pytorch>=2.6
  - tqdm>=4.66
  # development
  - hypothesis>=6.100
  - mypy>=1.11
  - pytest>=8.0
  - pyyaml>=6.0
  - ruff>=0.8
  - tensorboardx>=2.6
