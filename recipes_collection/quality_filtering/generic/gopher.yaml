# The Gopher rules for English prose, then exact and MinHash de-duplication.
language: en
