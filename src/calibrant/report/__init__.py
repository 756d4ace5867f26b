"""One offline HTML file for an evaluation or a blend."""
