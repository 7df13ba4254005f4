"""All that uses xparl, PARL's cluster: its programs, its key, and the jobs in which our workers run."""
