"""The benchmark behind `attentiongrid bench`.

Each module of `families` lists cases. A case prepares a trial, `race` times its contenders in
turn, `targets` judges the measurement and `report` prints it.
"""
