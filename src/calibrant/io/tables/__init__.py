"""What the columns of tables mean: `schema` decides, and `reading`, `applying` and `blends` act on that."""
