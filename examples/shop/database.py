"""The engine, the sessions and the queue, all on the database that DATABASE_URL names."""

import os

from sqlalchemy import create_engine
from sqlalchemy.orm import sessionmaker

from shop.models import Job
from sqla_queue import JobQueue, QueueSession

engine = create_engine(os.environ["DATABASE_URL"], pool_size=10)
Session = sessionmaker(engine, class_=QueueSession)

# Stores take turns, so a rush in one doesn't hold up the others.
jobs = JobQueue(Job, Session, fair_by=Job.store)
