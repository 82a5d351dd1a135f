"""`--max-drop`: what a score on --val can promise, and the search for the most that keeps the promise."""
