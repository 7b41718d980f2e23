"""What all of steplab's offline HTML pages share: a base template, styles and a sortable table."""
