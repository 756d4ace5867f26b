"""What a set of array files means: `settling` and `placement` decide, and `reading` and `applying` act on that."""
