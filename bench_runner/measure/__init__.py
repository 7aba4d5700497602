"""Makes one row out of timing, memory and verification, and serves those requests in a worker."""
