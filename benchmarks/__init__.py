"""Speed measurements. Run each module from the top of the checkout with `python -m`."""
