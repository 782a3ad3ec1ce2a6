"""`python -m lazyshard.check`: does lazyshard work on this machine, and how fast is it?"""
