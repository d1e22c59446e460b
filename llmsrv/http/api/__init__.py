"""The routes that run the model, with one file or folder for each dialect."""
