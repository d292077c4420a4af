"""What a learner's JupyterLab has that a stock one lacks. No file of Jupyter's own configuration is changed."""
