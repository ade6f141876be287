"""Finds out who a caller is: by a token, a JWT or a key to one sandbox."""
