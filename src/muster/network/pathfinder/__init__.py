"""Link measurement, and the search for the best ring."""
