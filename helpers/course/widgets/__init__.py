"""The lessons' pictures: one module a lesson, built from the pieces in `page`, `controls` and `plots`."""
