"""`python -m briki bench`, and the timing that it shares with the checkout's `./dev bench`."""
