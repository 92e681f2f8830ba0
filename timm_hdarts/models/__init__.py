"""The networks, their timm registration, and model directories."""
