"""An autograder for Gradescope. `archive` writes its zip, and the other modules run in Gradescope's container."""
