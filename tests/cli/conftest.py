from .launches import new_job  # noqa: F401  (a fixture)
