"""The methods: each is a frozen description that knows how to fit its map, and how to read it back."""
