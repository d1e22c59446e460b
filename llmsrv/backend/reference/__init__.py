"""The NumPy backend, which defines what each op means and is the oracle for every other backend."""
