"""Work of several passes, written once for every back end. The jobs differ only in which rows they sum."""
