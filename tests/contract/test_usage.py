"""Each result says what the work took."""

BURN = """
import time
data = b"x" * (60 << 20)
began = time.process_time()
while time.process_time() < began + 0.3:
    pass
"""
