"""A LangGraph agent on SQLAlchemy that knows nothing of rollwatch: docs/integrations.md runs it.

Its node saves an order, fails to reach the courier, and is retried. It gives the stock back before
the retry, but forgets the order. With `--fixed`, it deletes that too.
"""

import os
import sys
from typing import TypedDict

from langgraph.graph import START, StateGraph
from langgraph.types import RetryPolicy
from sqlalchemy import create_engine, func, make_url, select
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

engine = create_engine(make_url(os.environ["DATABASE_URL"]).set(drivername="postgresql+psycopg"))
outages = [ConnectionError("the courier did not answer")]


class Base(DeclarativeBase):
    pass


class Stock(Base):
    __tablename__ = "stock"
    sku: Mapped[str] = mapped_column(primary_key=True)
    qty: Mapped[int]


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    sku: Mapped[str]


class Request(TypedDict):
    sku: str


def book_courier():
    if outages:
        raise outages.pop()


def place_order(request: Request):
    with Session(engine) as session:
        stock, order = session.get(Stock, request["sku"]), Order(sku=request["sku"])
        stock.qty = Stock.qty - 1
        session.add(order)
        session.commit()
        try:
            book_courier()
        except ConnectionError:
            stock.qty = Stock.qty + 1
            if "--fixed" in sys.argv:
                session.delete(order)
            session.commit()
            raise


graph = StateGraph(Request)
graph.add_node(place_order, retry_policy=RetryPolicy(initial_interval=0.01, jitter=False))
graph.add_edge(START, "place_order")
with Session(engine) as session:
    earlier = session.scalar(select(func.count(Order.id)))
    graph.compile().invoke({"sku": "lamp"})
    print("orders placed:", session.scalar(select(func.count(Order.id))) - earlier)
