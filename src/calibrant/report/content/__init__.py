"""What goes on the page of each kind of result, and in which order."""
