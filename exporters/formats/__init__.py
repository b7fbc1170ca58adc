"""A trained model as the files that apps and other tools take."""
