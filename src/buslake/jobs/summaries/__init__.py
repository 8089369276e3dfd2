"""What each job reports when it ends: its counts, and the words for them."""
