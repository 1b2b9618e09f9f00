-- What nginx cannot do by configuration alone: latency, x-ms-range, errors and List Blobs.

local settings = require "settings" -- written by server.py
local PAGE = 5000

local service = {}
local counts = ngx.shared.counts
local names = {} -- sorted
if settings.listing then
    for name in io.lines(settings.listing) do names[#names + 1] = name end
end

local function arrive()
    counts:incr("requests", 1, 0)
    if settings.latency > 0 then
        ngx.sleep(settings.latency * (math.random() < settings.tail and 25 or 1))
    end
end

local function reply(status, body)
    local declaration = '<?xml version="1.0" encoding="utf-8"?>'
    ngx.status = status
    ngx.header["Content-Type"] = "application/xml"
    ngx.header["Content-Length"] = #declaration + #body
    ngx.print(declaration, body)
end

local function refuse(status, code)
    ngx.header["x-ms-error-code"] = code
    reply(status, "<Error><Code>" .. code .. "</Code></Error>")
end

local function element(tag, text)
    if not text then return "" end
    local escaped = text:gsub("[&<>]", { ["&"] = "&amp;", ["<"] = "&lt;", [">"] = "&gt;" })
    return "<" .. tag .. ">" .. escaped .. "</" .. tag .. ">"
end

local function first_at_or_after(name)
    local low, high = 1, #names + 1
    while low < high do
        local middle = math.floor((low + high) / 2)
        if names[middle] < name then low = middle + 1 else high = middle end
    end
    return low
end

local function list_blobs(query)
    local prefix, delimiter = query.prefix or "", query.delimiter or ""
    local limit = math.min(tonumber(query.maxresults) or PAGE, PAGE)
    local at = math.max(
        first_at_or_after(prefix),
        first_at_or_after(query.marker or ""),
        first_at_or_after(query.startFrom or ""))
    local stop = first_at_or_after(prefix .. "\255")
    local items, count = {}, 0
    while at < stop and count < limit do
        count = count + 1
        local name = names[at]
        local _, cut = name:find(delimiter, #prefix + 1, true)
        if delimiter ~= "" and cut then
            local folder = name:sub(1, cut)
            items[#items + 1] = "<BlobPrefix><Name>" .. folder .. "</Name></BlobPrefix>"
            at = first_at_or_after(folder .. "\255")
        else
            local properties = settings.properties[name:sub(-5, -5)]
            -- In pieces: LuaJIT hashes long strings by a few bytes, and near twins all collide.
            for _, piece in ipairs { "<Blob><Name>", name, "</Name>", properties, "</Blob>" } do
                items[#items + 1] = piece
            end
            at = at + 1
        end
    end
    return table.concat {
        '<EnumerationResults ServiceEndpoint="', settings.endpoint,
        '/" ContainerName="', settings.container, '">',
        element("Prefix", query.prefix), element("Marker", query.marker),
        element("MaxResults", query.maxresults), element("Delimiter", query.delimiter),
        "<Blobs>", table.concat(items), "</Blobs>",
        at < stop and element("NextMarker", names[at]) or "<NextMarker />",
        "</EnumerationResults>",
    }
end

function service.before_blob()
    local range = ngx.var.http_x_ms_range
    if range then ngx.req.set_header("Range", range) end
    arrive()
end

-- All that a SAS may do with a container is list it, and only with that permission.
function service.container()
    arrive()
    local query = ngx.req.get_uri_args()
    if settings.listing and query.comp == "list" then
        reply(200, list_blobs(query))
    else
        refuse(403, "AuthorizationPermissionMismatch")
    end
end

function service.missing()
    arrive()
    refuse(404, "BlobNotFound")
end

function service.take_count()
    ngx.print(counts:get("requests") or 0)
    counts:set("requests", 0)
end

return service
