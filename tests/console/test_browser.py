"""In headless Chromium."""

import pytest
from playwright.async_api import async_playwright, expect

from tests.console import scenes
from tests.support.programs import installed
from tests.support.services import item

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]

# The lowest WCAG contrast of any text, and whether the page is dark. A canvas flattens translucent backgrounds.
LOOKS = """() => {
    const canvas = document.createElement("canvas").getContext("2d", {willReadFrequently: true});
    const luminance = (colours) => {
        for (const colour of colours) { canvas.fillStyle = colour; canvas.fillRect(0, 0, 1, 1); }
        const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((c) => ((c / 255 + 0.055) / 1.055) ** 2.4);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const behind = (at) => at ? [...behind(at.parentElement), getComputedStyle(at).backgroundColor] : [];
    const contrasts = [...document.querySelectorAll("body *")]
        .filter((at) => [...at.childNodes].some((node) => node.nodeType === Node.TEXT_NODE && node.data.trim()))
        .map((at) => luminance(behind(at)) / luminance([getComputedStyle(at).color]))
        .map((ratio) => Math.max(ratio, 1 / ratio));
    return [Math.min(...contrasts), luminance(behind(document.body)) < 0.5];
}"""
BUTTONS_ARE_ENABLED = "() => document.readyState === 'complete' && document.getAnimations().length === 0"
# For each button, whether a click at its center would reach it.
BUTTONS_UNDER_POINTER = """(buttons) => buttons.map((button) => {
    button.scrollIntoView({block: "center"});
    const {x, y, width, height} = button.getBoundingClientRect();
    return document.elementFromPoint(x + width / 2, y + height / 2) === button;
})"""


@pytest.fixture
async def page(site):
    """Fails the test if any page logs an error, or asks another address for anything."""
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(
            executable_path=installed("chromium", package="chromium"), args=QUIET
        )
        page, faults = await browser.new_page(base_url=site), []
        page.on("console", lambda message: message.type in ("error", "warning") and faults.append(message.text))
        page.on("pageerror", faults.append)
        page.on("request", lambda request: request.url.startswith(f"{site}/console") or faults.append(request.url))
        yield page
        await browser.close()
    assert faults == []


async def sign_in(page, key):
    await page.goto("/console")
    await expect(page.get_by_label("API key")).to_be_focused()
    await page.keyboard.insert_text(key.key)
    await page.keyboard.press("Enter")
    await page.wait_for_url("**/console/")


async def test_an_approver_finds_and_approves_an_operation_by_keyboard_alone(acme, page):
    large = await scenes.awaiting(acme)

    async def go_to(name):
        for _ in range(40):
            await page.keyboard.press("Tab")
            if await page.evaluate("document.activeElement.innerText") == name:
                assert await page.evaluate("getComputedStyle(document.activeElement).outlineStyle") == "solid"
                async with page.expect_navigation():
                    return await page.keyboard.press("Enter")
        pytest.fail(f"Tab never reached {name}")

    await sign_in(page, acme.keys["approver"])
    await page.keyboard.type("/alice")
    async with page.expect_navigation(url="**/operations?q=alice"):
        await page.keyboard.press("Enter")
    await go_to("large")
    await go_to("Approve 750.00 EUR")
    await expect(page.get_by_role("status")).to_contain_text("Approved large")
    assert (await acme.outcome(large["id"]))["status"] == "fulfilled"


async def test_the_chart_is_live_and_every_page_is_legible_in_light_and_dark_and_on_a_phone(deployed, acme, page):
    await scenes.unreadable(deployed, acme, "letter")
    await scenes.awaiting(acme)
    await scenes.shadowed(acme)
    await scenes.held(acme)
    await sign_in(page, acme.keys["operator"])
    await page.evaluate("window.neverReloaded = true")
    await acme.batch([item(f"k{n}", amount_minor=1) for n in range(200)])
    ledger = "[...document.querySelectorAll('.legend li')].find((line) => line.innerText.startsWith('ledger'))"
    await page.wait_for_function(f"() => window.neverReloaded && {ledger}?.lastChild.innerText > 0")
    await expect(page.locator("#chart polyline")).to_have_count(2)

    await page.set_viewport_size({"width": 390, "height": 800})
    links = await page.locator("aside nav a").evaluate_all("(links) => links.map((link) => link.href)")
    assert len(links) == 9
    for link in [*links, "/console/operation?key=payout"]:
        await page.goto(link)
        assert await page.evaluate("document.documentElement.scrollWidth") <= 390, link
        cards = page.locator(".card")
        assert await cards.evaluate_all("(all) => all.every((each) => each.scrollWidth <= each.clientWidth)"), link
        for scheme in ("light", "dark"):
            await page.emulate_media(color_scheme=scheme)
            contrast, is_dark = await page.evaluate(LOOKS)
            assert contrast >= 4.5 and is_dark == (scheme == "dark"), (link, scheme)


async def get_center(locator):
    box = await locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


async def get_statuses(tenant, intents):
    return [(await tenant.get(f"/v1/intents/{intent['id']}")).json()["status"] for intent in intents]


async def click_and_wait_for_paint(page, locator):
    """Click `locator`, leave the pointer there, and return the pointer's position once the next page is painted."""
    position = await get_center(locator)
    async with page.expect_navigation(wait_until="commit"):
        await locator.click()
    await page.wait_for_function("() => performance.getEntriesByName('first-contentful-paint').length")
    return position


async def test_second_click_after_reload_does_not_approve_next_card(acme, page):
    intents = [await scenes.awaiting(acme, f"credit-{index}") for index in range(5)]
    await sign_in(page, acme.keys["approver"])
    await page.goto("/console/approvals")
    approval_urls = []
    page.on("request", lambda request: request.method == "POST" and approval_urls.append(request.url))
    top_button = page.get_by_role("button", name="Approve").first
    # The first approval adds the banner. From then on, each top card's button has the same position.
    await click_and_wait_for_paint(page, top_button)

    position = await click_and_wait_for_paint(page, top_button)
    await page.mouse.down(click_count=2)
    await page.mouse.up(click_count=2)
    await page.wait_for_function(BUTTONS_ARE_ENABLED)
    assert len(approval_urls) == 2 and await get_center(top_button) == position

    # A slow double click is reported by the system as one, or arrives as two single clicks.
    for click_count in (1, 2):
        await page.mouse.down(click_count=click_count)
        await page.mouse.up(click_count=click_count)
        await expect(page.get_by_role("alert")).to_contain_text("That click was ignored")
    await expect(page.get_by_role("status")).to_contain_text("Approved credit-3")
    assert len(approval_urls) == 2

    await click_and_wait_for_paint(page, top_button)
    await expect(page.get_by_role("status")).to_contain_text("Approved credit-2")
    statuses = await get_statuses(acme, intents)
    assert [status == "awaiting_approval" for status in statuses] == [True, True, False, False, False]


async def test_no_form_button_on_any_page_takes_clicks_at_first_paint_without_script(deployed, acme, page):
    await scenes.unreadable(deployed, acme, "letter")
    await scenes.awaiting(acme)
    await scenes.shadowed(acme)
    await scenes.held(acme)
    await page.route("**/*.js", lambda route: route.fulfill(content_type="text/javascript", body=""))
    retry_path = "dead-letters/change?verb=retry&database=ledger&owner=ledger&cause=unreadable"
    for role, paths in [
        ("approver", ["approvals", "operation?key=large", "shadow"]),
        ("operator", ["holds", "controls", retry_path]),
    ]:
        await page.context.clear_cookies()
        await sign_in(page, acme.keys[role])
        for path in paths:
            # With the animation clock stopped, the page stays as it was at its first paint.
            session = await page.context.new_cdp_session(page)
            await session.send("Animation.setPlaybackRate", {"playbackRate": 0})
            await page.goto(f"/console/{path}")
            hit_results = await page.locator("form[method=post] button").evaluate_all(BUTTONS_UNDER_POINTER)
            assert len(hit_results) > 1 and not any(hit_results), path
            await session.send("Animation.setPlaybackRate", {"playbackRate": 1})
