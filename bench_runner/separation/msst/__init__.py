"""The models of Music-Source-Separation-Training."""
