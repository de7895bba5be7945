"""Running a file of requests: in prefix order, written as it goes, and resumable."""
