-- Each city's revenue by day, and the part of it that came from gifts.
select city, day, count(*) as orders, sum(euros) as revenue, sum(euros) filter (where is_gift) as gift_revenue
from paid_orders
group by all
