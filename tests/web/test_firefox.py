from bikesched import PermanentError
from bikesched.web import TokenAuth
from tests.support.nodes import reaches
from tests.web.conftest import handles

ENTER = "\ue007"


async def test_the_main_paths_work_in_firefox(node, site, serve, firefox):
    outages = ["the bank is down"]

    async def order(job):
        if outages:
            raise PermanentError(outages.pop())
        return await job.wait_for_event("await-payment", "paid", job.payload)

    await handles(node, "order", order)
    auth = TokenAuth("ada")
    await firefox.goto(f"{await serve(site(auth))}/ops/schedule?token={auth.token}")
    await firefox.type("[name=name]", "order")
    await firefox.type("[name=payload]", "[4711")
    await firefox.type("[name=reference]", f"order-4711{ENTER}")
    await firefox.shows("has a mistake in line 1, column 6")
    assert await firefox.evaluate("document.querySelector('[name=payload]').value") == "[4711"
    await firefox.evaluate("document.querySelector('[name=payload]').value = '4711'")
    await firefox.click("Schedule")
    await firefox.shows("the bank is down")

    await firefox.click("Failures")
    await firefox.click("Retry…")
    await firefox.click("Retry 1 job")
    await firefox.shows("Retried 1 job.")
    [job] = await node.admin.jobs()
    await reaches(node.job(job.id), "waiting")

    await firefox.type("#find", f"order-4711{ENTER}")
    await firefox.shows("It waits for the event paid")
    await firefox.evaluate("document.querySelector('main a.danger').focus()")
    await node.publish("paid", 4711)
    await firefox.shows("It succeeded")  # with no reload
    assert await firefox.evaluate("document.activeElement.textContent") == "Delete…"
