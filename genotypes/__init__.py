"""The built-in genotypes. Each NAME.json here registers NAME_cifar and NAME_imagenet."""
