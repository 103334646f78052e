"""Running code that was written for dense weights, and finding out how it uses them."""
