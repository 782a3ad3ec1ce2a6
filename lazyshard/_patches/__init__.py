"""Every change to torch and to other libraries. `table` lists them."""
