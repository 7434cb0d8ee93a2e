"""Output folders, the call log, and the runner that fills them."""
