"""The tables and figures of the HC-SOINN paper, one study each. docs/reproducing.md is the manual."""
