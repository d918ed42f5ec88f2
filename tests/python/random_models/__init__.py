"""The models of test_random_models.py."""
