"""Schema inference from feature statistics, and the sidecars that store them."""
