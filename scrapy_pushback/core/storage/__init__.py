"""What outlasts a run: each scope's pace, each stated limit's budget, and the rules.

    entries.py    what is stored, on which clock, and what a store has to offer
    keeper.py     when it is read and written
    screen.py     which of it binds under the present settings
    database.py   how an SQLite file is opened; paths.py says where
    places.py     `scrapy pushback hosts` and `forget`; listing.py has their words

The state file and a job are both stores of one `Keeper`. A fleet has the same entries on the same
rule for clocks, but passes them from worker to worker with a lease.
"""
