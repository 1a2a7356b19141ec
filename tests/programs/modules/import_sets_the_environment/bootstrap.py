import os

os.environ["PLOT_BACKEND"] = "files"
READY = True
