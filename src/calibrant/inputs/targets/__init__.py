"""Convert text targets to numbers, by the rules that tables follow."""
