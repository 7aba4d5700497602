"""One module for each thing that a user asks. The command line and Python share them."""
