"""Random access to labeled images, with one reader for each kind of dataset."""
