"""Built-in tasks, and the training loop that the command and the examples share."""
