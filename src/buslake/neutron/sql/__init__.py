"""The `neutron` views, which place each row in its run."""
