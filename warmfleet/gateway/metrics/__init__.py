"""Reports what a gateway and its fleet do: as metrics for Prometheus, and as recorded traces."""
