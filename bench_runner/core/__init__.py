"""What every package uses: errors, units, the columns of a row, and safe reading and writing of files."""
