"""The runs behind the Python files in tests/released/0.2.0.

Each module has a table of cases and a function `write`. `test_released.py` runs the same cases, and
compares them with the files. To store a new set, run this in tests/python with a released fwdgrad,
and keep the older sets:

    python -m released FOLDER
"""
