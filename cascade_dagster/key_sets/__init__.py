"""Key sets: where their keys come from, and the form in which tasks load them."""
